import re


def brief_and_right(response: str, answer: str, prompt: str) -> dict[str, float]:
    """1 for naming the answer within eight words, and less for each word more. `right` is logged as `reward/right`."""
    # Only the first new name counts, or a list of cities would be right for every row.
    names = [name for name in re.findall(r"[A-Z]\w+", response) if name not in f"The {prompt}"]
    right = names[:1] == [answer]
    return {"score": right * 8 / max(len(response.split()), 8), "right": right}
