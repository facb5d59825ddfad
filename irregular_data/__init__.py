"""Records, plans and control paths. Nothing here knows of models."""
