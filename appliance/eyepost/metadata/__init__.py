"""What a file states about its photo: patient ID, laterality and acquisition date, from tags or its name."""
