"""Tasks in the database: the queue, the attempts in flight and the history."""
