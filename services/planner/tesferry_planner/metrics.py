"""The planner's Prometheus metrics."""

from prometheus_client import Counter, Histogram

PLANS = Counter(
    "tesferry_planner_plans", "Tasks checked, by outcome: planned or refused.", ["outcome"]
)
PLAN_SECONDS = Histogram(
    "tesferry_planner_plan_seconds",
    "Time taken to check and plan one task.",
    buckets=(0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10),
)
TASKS = Counter(
    "tesferry_planner_tasks",
    "Tasks on Kubernetes, by event: submitted, lost (ended for want of a worker) or released.",
    ["event"],
)
SWEEP_FAILURES = Counter(
    "tesferry_planner_sweep_failures", "Sweeps, or steps for one task in a sweep, that failed."
)
