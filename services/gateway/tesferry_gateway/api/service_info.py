"""What the gateway says of itself."""

from importlib.metadata import version
from importlib.resources import files

import yaml

from tesferry import backend_parameters
from tesferry.storage import clouds
from tesferry.v1.config_pb2 import Config
from tesferry_gateway.api.views import Document


def service_info(config: Config, *, on_kubernetes: bool) -> Document:
    """All but `organization`, whose URL is the one that the request came to."""
    parameters = [
        name
        for name in backend_parameters.NAMES
        if on_kubernetes or name not in backend_parameters.PLACEMENT
    ]
    return {
        "id": "tesferry.gateway",
        "name": "tesferry",
        "description": f"A GA4GH TES 1.1 server. Backend parameters: {', '.join(parameters)}.",
        "type": {"group": "org.ga4gh", "artifact": "tes", "version": "1.1.0"},
        "version": version("tesferry"),
        "storage": _storage(config),
        "tesResources_backend_parameters": parameters,
    }


def openapi_document() -> Document:
    text = files(__package__).joinpath("openapi.yaml").read_bytes()
    document: Document = yaml.load(text, yaml.CSafeLoader)
    return document


def _storage(config: Config) -> list[str]:
    """Toil takes each entry as a prefix of the URLs that it may use."""
    prefixes = {f"s3://{entry.bucket}" for entry in config.generic_s3 if not entry.disabled}
    prefixes |= clouds.url_prefixes(config)
    if shared := config.shared_volume.host_base_path:
        prefixes.add(f"file://{shared}")
    return [*sorted(prefixes), "drs://", "ftp://", "http://", "https://"]
