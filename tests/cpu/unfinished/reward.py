def score(response, weights=None, cap=None):
    return sum(character.isdigit() for character in response) / 4
