"""Making a topic's segments short for a moment, so that its next record closes the one that is being written."""

import contextlib
from collections.abc import AsyncIterator, Mapping, Sequence

from aiokafka import errors
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from stream_rl.broker.kafka_connection import Connection

SHORT_MS = 500
_AGE = "segment.ms"
_SET_ON_THE_TOPIC = 1
_REFUSALS = (errors.TopicAuthorizationFailedError, errors.PolicyViolationError, errors.InvalidConfigurationError)

Settings = dict[str, str]


@contextlib.asynccontextmanager
async def short_segments(
    connection: Connection, admin: AIOKafkaAdminClient, topics: Sequence[str]
) -> AsyncIterator[list[str]]:
    """Yield the topics for which the cluster does not allow it. A value that a crash has left behind is removed."""
    own = await connection.ask(lambda: _own_settings(admin, topics))
    usual = {
        topic: {key: value for key, value in settings.items() if (key, value) != (_AGE, str(SHORT_MS))}
        for topic, settings in own.items()
        if settings.get("max.compaction.lag.ms") != str(SHORT_MS)  # that keeps a compacted topic's segments short
    }
    short = {topic: settings | {_AGE: str(SHORT_MS)} for topic, settings in usual.items()}
    refused = await connection.ask(lambda: _replace_settings(admin, short))
    yield [topic for topic in topics if topic in refused or topic not in own]
    await connection.ask(lambda: _replace_settings(admin, {t: s for t, s in usual.items() if t not in refused}))


async def _own_settings(admin: AIOKafkaAdminClient, topics: Sequence[str]) -> dict[str, Settings]:
    """Those that differ from the broker's defaults. The client can only replace all of them together."""
    (answer,) = await admin.describe_configs([ConfigResource(ConfigResourceType.TOPIC, topic) for topic in topics])
    return {
        topic: {key: value for key, value, _, source, *_ in entries if source == _SET_ON_THE_TOPIC}
        for code, _, _, topic, entries in answer.resources
        if _is_allowed(code)
    }


async def _replace_settings(admin: AIOKafkaAdminClient, settings: Mapping[str, Settings]) -> set[str]:
    """Return the topics for which it was refused."""
    if not settings:
        return set()
    (answer,) = await admin.alter_configs([ConfigResource(ConfigResourceType.TOPIC, *one) for one in settings.items()])
    return {topic for code, _, _, topic in answer.resources if not _is_allowed(code)}


def _is_allowed(code: int) -> bool:
    if (error := errors.for_code(code)) is not errors.NoError and error not in _REFUSALS:
        raise error
    return error is errors.NoError
