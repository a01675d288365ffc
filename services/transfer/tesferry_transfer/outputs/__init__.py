"""Publishing: from a task's workspace to the stores."""
