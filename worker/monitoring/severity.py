"""The display severity of an episode, shared by the console and the reports."""

from typing import Protocol

# From worst to best. Each is also a class in the style sheet.
EPISODE_SEVERITIES = ("strong", "ordinary", "weak", "instrument", "silent", "drifting")
_SEVERITY_BY_KIND = frozendict(silence="silent", sensor="instrument", input="instrument", drift="drifting")


class TieredEpisode(Protocol):
    @property
    def kind(self) -> str: ...
    @property
    def tier(self) -> str | None: ...


def get_severity(episode: TieredEpisode) -> str:
    """Return one of EPISODE_SEVERITIES: the tier of a process or audit episode, or else a value for its kind."""
    return _SEVERITY_BY_KIND.get(episode.kind, episode.tier or "weak")


def get_badge_text(episode: TieredEpisode) -> str:
    """Return the severity of a process or silence episode, and the kind of any other."""
    return get_severity(episode) if episode.kind in ("process", "silence") else episode.kind
