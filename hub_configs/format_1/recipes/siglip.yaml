# SigLIP's objective on T3D's towers, sizes and schedule.
extends: t3d
method: ct_siglip
