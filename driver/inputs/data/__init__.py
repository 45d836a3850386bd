"""Data as users hand it over: arrays, images, audio and labels."""
