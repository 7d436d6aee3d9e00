def names_answer(response: str, answer: str) -> float:
    return float(answer.lower() in response.lower())


def brevity(responses: list[str]) -> list[float]:
    """The share of the group's responses that are longer than each."""
    return [sum(len(other) > len(response) for other in responses) / len(responses) for response in responses]
