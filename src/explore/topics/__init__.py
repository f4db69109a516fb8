"""One package for each subject of investigation. Import the one you need."""
