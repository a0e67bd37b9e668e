"""Pin the embedded broker's jars: `python scripts/pin_kafka.py KAFKA_VERSION LOG4J_VERSION` (needs mvn).

Maven resolves them here, once, so that users need only download a list. jgo's resolver will not do: it
picks kafka-clients 3.9 for a Kafka 4 broker.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from stream_rl.broker.embedded.jars import PINS, sha256

DEPENDENCY = "<dependency><groupId>{}</groupId><artifactId>{}</artifactId><version>{}</version></dependency>"


def main(kafka: str, log4j: str) -> None:
    wanted = [
        ("org.apache.kafka", "kafka_2.13", kafka),
        ("org.apache.logging.log4j", "log4j-slf4j-impl", log4j),  # Kafka logs through SLF4J 1, not 2
    ]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "pom.xml").write_text(
            "<project><modelVersion>4.0.0</modelVersion><groupId>pin</groupId><artifactId>pin</artifactId>"
            f"<version>1</version><dependencies>{''.join(DEPENDENCY.format(*w) for w in wanted)}"
            "</dependencies></project>"
        )
        options = ["-DincludeScope=runtime", "-Dmdep.useRepositoryLayout=true", "-DoutputDirectory=jars"]
        subprocess.run(["mvn", "-q", "-C", "dependency:copy-dependencies", *options], cwd=folder, check=True)
        root = Path(folder, "jars")
        jars = sorted(root.rglob("*.jar"))
        PINS.write_text("".join(f"{sha256(jar.read_bytes())}  {jar.relative_to(root).as_posix()}\n" for jar in jars))


if __name__ == "__main__":
    main(*sys.argv[1:])
