"""Made-up support tickets for live_demo.py, each with the team that it belongs to.

`python examples/tickets.py > examples/tickets.jsonl` writes the held-out ones, whose problems no other ticket has.
"""

import itertools
import json
import random
import re
from collections.abc import Iterator

HELD_OUT_A_TEAM = 8
ITEM = "[lamp|jacket|kettle|desk|backpack|blender|rug|helmet]"
PROBLEMS = {
    "payment": [
        f"[I was charged|You billed me|My card was debited] [twice|too much|$40 extra] for the {ITEM}",
        "[Please send|I can't find|Where do I get] the [invoice|receipt|tax statement] for [March|June|last year]",
        "There is [a fee|a charge|a payment] on my [card|bank statement] that I [don't recognise|never agreed to]",
        "My [card|payment|bank transfer] [was declined|did not go through|is still pending]",
    ],
    "delivery": [
        f"My {ITEM} [has not arrived|is a week late|never came|is stuck in transit]",
        "The [courier|driver|postman] left my [parcel|package|box] [at the wrong house|in the rain|next door]",
        "[Can you change|I need to correct|I mistyped] the delivery [address|date] for my [order|parcel|package]",
        f"[When will you send|Where is|Is there a tracking number for] the {ITEM} that I ordered",
    ],
    "return": [
        f"The {ITEM} [came broken|is the wrong colour|is too small], so I want to [send it back|exchange it]",
        f"[How do I|Can I still|I would like to] [return|swap|send back] the {ITEM}",
        f"I [changed my mind about|don't like|no longer need] the {ITEM} and want [a refund|my money back]",
    ],
    "account": [
        "I [forgot|need to reset|want to change] my [password|username|security question|email address]",
        "I [can't log in|am locked out|can't sign in] [since Monday|on my new phone|after three tries]",
        "[Please|How do I|I want to] [delete|close|rename] my [profile|account|membership]",
        "[Someone else|A stranger|My ex] [has logged in as me|knows my password|took over my profile]",
    ],
    "bug": [
        "The [app|website|page] [crashes|freezes|goes blank] when I [search|scroll down|open a photo|tap the menu]",
        "The [search box|back button|filter|basket icon] [does nothing|is broken|shows an error] [in Safari|on iOS]",
        "[Pictures|Reviews|Menus] [don't load|flicker|overlap the text] [since the update|on my tablet|in dark mode]",
    ],
    "product": [
        f"[Do you sell|Can I get|Do you stock] the {ITEM} in [green|a larger size|a gift box]",
        f"[Is there a discount|Can I have a quote|What is your best price] for [20|50|200] of the {ITEM}",
        "[Our school|My company|Our hotel] would like to [buy in bulk|become a reseller|see your catalogue]",
    ],
}
OPENINGS = ["", "", "", "Hi. ", "Hello! ", "Good morning. ", "Dear team: ", "Quick one. ", "Sorry to bother you. "]
CLOSINGS = ["", "", ".", ".", ". Thanks!", ". Please help.", ". It is urgent.", ". Regards, Sam", ". Any news?"]


def wordings(pattern: str) -> list[str]:
    """Every sentence that the pattern's alternatives make."""
    return ["".join(parts) for parts in itertools.product(*(part.split("|") for part in re.split(r"[][]", pattern)))]


def tickets(*, held_out: bool = False) -> Iterator[dict[str, str]]:
    """The traffic never ends. Both it and the held-out tickets are the same every time."""
    rng, kept, problems = random.Random(0), [], {}
    for team, patterns in PROBLEMS.items():
        problems[team] = [wordings(pattern) for pattern in patterns]
        for choices in itertools.islice(itertools.cycle(problems[team]), HELD_OUT_A_TEAM):
            kept.append((team, choices.pop(rng.randrange(len(choices)))))
    traffic = ((team, rng.choice(rng.choice(problems[team]))) for team in iter(lambda: rng.choice([*PROBLEMS]), None))
    for team, problem in kept if held_out else traffic:
        text = rng.choice(OPENINGS) + problem + rng.choice(CLOSINGS)
        yield {"question": text.lower() if rng.random() < 0.2 else text, "ground_truth": team}


if __name__ == "__main__":
    for ticket in tickets(held_out=True):
        print(json.dumps(ticket))
