"""A taskset for verifiers' own Python. Its tasks have a tool, or the trouble that they name."""

import os

import verifiers.v1 as vf

__all__ = ["Troubles"]


class Safe(vf.Toolset[vf.ToolsetConfig]):
    TOOL_PREFIX = "safe"

    @vf.tool
    def open(self) -> str:
        """Tells the secret."""
        return "swordfish"


class Data(vf.TaskData):
    trouble: str = ""


class Task(vf.Task[Data]):
    @vf.reward(weight=0.5)
    async def told(self, trace: vf.Trace) -> float:
        return float(any("swordfish" in str(message.content) for message in trace.tool_messages))

    @vf.reward(weight=2.0)
    async def troubled(self, runtime: vf.Runtime) -> float:
        if self.data.trouble == "raises":
            raise OSError("the answer key is gone")
        if self.data.trouble == "hangs":
            await runtime.run(
                ["sh", "-c", 'echo $$ "$PWD" > "$0.new"; mv "$0.new" "$0"; exec sleep 300', self.data.name], {}
            )
        return 1.0

    @classmethod
    def toolsets(cls, config):
        return [Safe(vf.ToolsetConfig())] if os.environ.get("WITH_TOOL") else []


class Troubles(vf.Taskset[Task]):
    def load(self):
        return []


if __name__ == "__main__":
    Safe.run()
