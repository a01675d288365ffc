"""The worker of a submitted task, as it runs in a Pod."""
