"""The planner: turns a task into a storage plan, and runs it on Kubernetes."""
