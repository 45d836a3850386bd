"""What users hand over: models, arrays, images and labels."""
