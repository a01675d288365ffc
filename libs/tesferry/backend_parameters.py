"""The keys of `resources.backend_parameters` that tesferry knows. Case does not matter."""

MISSING_OUTPUTS = "missing_outputs"
# Where and for how long executors run. Only Kubernetes honours these.
PLACEMENT = ("gpu_count", "gpu_resource", "preemptible", "profile", "wall_time", "zones")
NAMES = (MISSING_OUTPUTS, *PLACEMENT)
