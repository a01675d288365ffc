"""What tesferry runs in Pods besides its services: a task's worker, and the certificates Job."""
