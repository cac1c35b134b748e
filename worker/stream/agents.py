"""The table of agents. Its imports are lazy, so the command line can list the names without loading any agent."""

lazy from collections.abc import Callable
lazy from contextlib import ExitStack
lazy from functools import partial

lazy from worker.settings import Settings
lazy from worker.store import Engine
lazy from worker.store.audits import AuditSummary
lazy from worker.stream.auditor import AUDIT_INTERVAL_SECONDS, AUDIT_TIMEOUT_SECONDS, Auditor
lazy from worker.stream.connectors.connector import create_connector
lazy from worker.stream.connectors.protocols import create_connection_factory
lazy from worker.stream.forwarder.forwarder import Forwarder
lazy from worker.stream.recorder import Recorder
lazy from worker.stream.runner import JobSpec, PeriodicTaskSpec
lazy from worker.stream.scorer.model_cache import ModelCache
lazy from worker.stream.scorer.resources import ScorerResources
lazy from worker.stream.scorer.roles import build_scorer_roles
lazy from worker.stream.scorer.scorer import create_scorer
lazy from worker.stream.scorer.warm_up import warm_up_kernels

type AgentSpecs = list[JobSpec | PeriodicTaskSpec]


class AgentContext:
    """What a worker gives its agents. `on_error` stops the worker, and `exit_stack` is closed when it has stopped."""

    # Not a dataclass, which would evaluate the annotations and so resolve the lazy imports.
    def __init__(
        self,
        settings: Settings,
        instance: str,
        engine: Engine,
        on_error: Callable[[Exception], None],
        on_audit: Callable[[AuditSummary], None],
        exit_stack: ExitStack,
    ) -> None:
        self.settings = settings
        self.instance = instance
        self.engine = engine
        self.on_error = on_error
        self.on_audit = on_audit
        self.exit_stack = exit_stack
        self.model_cache: ModelCache | None = None  # Set if the worker runs the scorer.
        self.on_scorer_backlog: Callable[[float | None], None] = lambda since: None

    def get_local_assets(self) -> frozenset[str] | None:
        """Return the assets that this worker scores, or None if it has no scorer or is the only worker that has."""
        if self.model_cache is None or self.model_cache.holds_all_partitions:
            return None
        return self.model_cache.requested_assets


def _build_scorer(context: AgentContext) -> AgentSpecs:
    settings = context.settings
    roles = build_scorer_roles(settings)
    warm_up_kernels(settings, context.engine)
    resources = ScorerResources(context.engine, settings.inputs.limits.assets, [role.name for role in roles])
    resources.poller.start(context.on_error)
    context.model_cache = resources.model_cache
    context.on_scorer_backlog = resources.input_progress.set_group_backlog
    return [
        JobSpec(role.name, partial(create_scorer, settings, role, context.instance, resources), is_critical=True)
        for role in roles
    ]


def _build_recorder(context: AgentContext) -> AgentSpecs:
    return [JobSpec("recorder", partial(Recorder, context.settings, context.instance, context.engine))]


def _build_auditor(context: AgentContext) -> AgentSpecs:
    auditor = Auditor(context.settings, context.instance, context.get_local_assets, context.on_audit)
    context.exit_stack.callback(auditor.close)
    return [PeriodicTaskSpec("auditor", auditor.audit_batch, AUDIT_INTERVAL_SECONDS, AUDIT_TIMEOUT_SECONDS)]


def _build_forwarder(context: AgentContext) -> AgentSpecs:
    if not context.settings.forward.receiver_urls:
        return []
    return [JobSpec("forwarder", partial(Forwarder, context.settings, context.instance))]


def _build_connectors(context: AgentContext) -> AgentSpecs:
    settings = context.settings
    specs: AgentSpecs = []
    for source in settings.inputs.connector_sources:
        factory = create_connection_factory(settings.inputs, source)
        create_job = partial(create_connector, settings, source, context.instance, factory)
        specs.append(JobSpec(f"connector {source.kafka_topic}", create_job))
    return specs


# The keys are the values of `plantwatch run --agents`.
AGENTS: frozendict[str, Callable[[AgentContext], AgentSpecs]] = frozendict(
    scorer=_build_scorer,
    recorder=_build_recorder,
    auditor=_build_auditor,
    forwarder=_build_forwarder,
    connectors=_build_connectors,
)
