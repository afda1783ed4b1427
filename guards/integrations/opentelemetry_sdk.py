"""OpenTelemetry's SDK: a check of the private names with which workers' spans are sent back."""

from opentelemetry import trace, version  # noqa: F401
from opentelemetry.sdk import trace as sdk
from opentelemetry.sdk.resources import Resource

from towline.guards.context.compatibility import require


def activate() -> None:
    provider = sdk.TracerProvider(resource=Resource.get_empty(), shutdown_on_exit=False)
    require(trace, "_TRACER_PROVIDER")
    require(sdk, "_Span")
    require(provider, "_active_span_processor")
    if isinstance(tracer := provider.get_tracer(__name__), sdk.Tracer):  # unless it is disabled
        require(tracer, "_span_limits", "_instrumentation_scope")
