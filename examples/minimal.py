"""The textbook loop. The model is a plain function of the history, and the tools are a dict."""

from treadle import run_agent

GOAL = "Look up the number for London, add 100 to it, and report the sum."


def lookup(name):
    return {"London": 9, "Paris": 11}[name]


def calc(a, b):
    return a + b


def model(history):
    last = history[-1]
    if last["role"] == "user":
        return {"type": "tool", "name": "lookup", "input": {"name": "London"}}
    if last["name"] == "lookup":
        return {"type": "tool", "name": "calc", "input": {"a": last["content"], "b": 100}}
    return {"type": "final", "answer": f"The result is {last['content']}."}


TOOLS = {"lookup": lookup, "calc": calc}

if __name__ == "__main__":
    print(run_agent(GOAL, model=model, tools=TOOLS, max_steps=3))
