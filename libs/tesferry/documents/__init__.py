"""Reading and checking documents: JSON and YAML, TES tasks, and stored formats."""
