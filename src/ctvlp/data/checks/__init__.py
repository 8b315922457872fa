"""`ctvlp check`: what is wrong with a cohort."""
