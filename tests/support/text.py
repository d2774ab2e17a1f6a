"""Made-up prose with enough grammar for a tiny model to learn."""

import random

QUICK = ["--size", "tiny", "--vocab-size", "360", "--max-length", "32", "--batch-size", "8"]

PEOPLE = ["The old miller", "A young sailor", "My quiet neighbour", "That clever baker", "Her eldest cousin"]
DEEDS = ["walked slowly towards", "never returned from", "sang loudly beside", "waited all night near", "wrote about"]
PLACES = ["the frozen river", "a ruined chapel", "our café in Évora", "the northern harbour", "his little garden"]


def sentence(chance):
    return f"{chance.choice(PEOPLE)} {chance.choice(DEEDS)} {chance.choice(PLACES)}{chance.choice('...!?')}"


def prose(seed, paragraphs):
    chance = random.Random(seed)
    return [" ".join(sentence(chance) for _ in range(chance.randint(1, 8))) for _ in range(paragraphs)]


# From the Universal Declaration of Human Rights.
HINDI = [
    "सभी मनुष्यों को गौरव और अधिकारों के मामले में जन्मजात स्वतन्त्रता और समानता प्राप्त है",
    "प्रत्येक व्यक्ति को जीवन स्वाधीनता और वैयक्तिक सुरक्षा का अधिकार है",
]


class Text(str):
    """A corpus of one passage."""

    def shuffled_passages(self):
        yield self
