"""The web page: sign-in, the list of tasks, and one task's report."""
