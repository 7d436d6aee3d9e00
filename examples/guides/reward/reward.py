import re


def names_answer(response: str, answer: str, prompt: str) -> float:
    """Only the first new name counts, or a list of cities would be right for every row."""
    names = [name for name in re.findall(r"[A-Z]\w+", response) if name not in f"The {prompt}"]
    return float(names[:1] == [answer])


def brevity(responses: list[str]) -> list[float]:
    """The share of the group's responses that are longer than each."""
    return [sum(len(other) > len(response) for other in responses) / len(responses) for response in responses]
