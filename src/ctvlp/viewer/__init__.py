"""The page that `ctvlp view` opens. NiiVue draws the scan, and FastAPI serves what the model makes of it."""
