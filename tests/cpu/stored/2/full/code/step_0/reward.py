def score(response):
    return sum(character.isdigit() for character in response) / 4
