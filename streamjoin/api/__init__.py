"""What users write jobs with. `public` lists the names."""
