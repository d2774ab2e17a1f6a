"""What `verify` reads."""

SENTENCES = [
    "The river rose in the night, and by morning the lower field had become a lake with a fence running through it.",
    "Nobody was surprised.",
    "She kept the ledger for 41 years; her café in São Paulo never once closed its books late.",
    "Would the bridge hold? The engineers thought so, but they walked across one at a time.",
]

# Over 512 tokens, with no repeats. Repeated sentences magnify rounding tenfold, until stock's own fp32 is further
# from its fp64 than our limits allow, and so no longer a reference.
PASSAGE = " ".join(
    [
        *SENTENCES,
        "On the far bank stood the mill, which had ground no flour since the war and now held the town's archive.",
        "Its keeper had spent the small hours carrying boxes up three flights of stairs, oldest first, on the theory "
        "that whatever had lasted longest deserved to last a little longer.",
        "By dawn the baptisms of two centuries lay drying along the attic floor, weighted at the corners with spoons.",
        "The school was shut, so the children came to watch, and were put to work.",
        "One girl found a map on which the whole valley was marked as marsh; she asked why anyone had built there, "
        "and was told to mind the ink.",
        "Around noon a lorry arrived from the coast with sandbags, blankets and, through some confusion at the depot, "
        "600 tins of apricots.",
        "The mayor made a short speech from its tailboard.",
        "He promised an inquiry, a higher wall and a new pump, much as his father had in 1987, and the older people "
        "nodded at the familiar parts.",
        "Meanwhile the vet was rowing from farm to farm, counting sheep in earnest for once.",
        '"Eleven missing," she reported, "and one that belongs to nobody."',
        "Power came back on Thursday, though only to the houses above the church.",
        "Those who had freezers cooked everything in them, and for two evenings the square smelled of venison, plums "
        "and wet plaster.",
        "When the water finally drew off, it left a brown line across every door, as level as if a surveyor had ruled "
        "it.",
        "Insurers sent a young man in the wrong shoes, who photographed each line and wrote down its height.",
        "Some families painted over theirs within the week.",
        "Others screwed a brass plate beside it, giving the date, so that visitors could be made to guess.",
        "Spring was unusually kind that year: barley came up thick wherever the silt had settled, herons nested "
        "behind the tannery, and a pear tree long thought dead put out blossom on one side.",
        "The inquiry met twice, lost its chairman to a better post, and published ninety pages that blamed the rain.",
        "As for the stray ewe, it was never claimed.",
        "It lives behind the station, where the porter feeds it biscuits, and it climbs onto the coal bunker whenever "
        "clouds gather in the west.",
        "People who pretend not to believe in such things have been seen glancing at it before hanging out their "
        "washing.",
    ]
)
