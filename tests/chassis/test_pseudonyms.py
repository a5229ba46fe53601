from tiltyard_chassis.pseudonyms import pseudonym


def test_the_formula_is_fixed_since_stored_text_is_found_by_it():
    # printf ann@example.com | openssl dgst -sha256 -hmac t0123456789
    assert pseudonym("t0123456789", "ann@example.com") == "34b5422e7082f32e536602009836c4ac"


def test_ids_and_installations_that_differ_in_any_way_get_their_own():
    users = ["ann", "Ann", "ann ", "ann\ud83d", "ann\ud83e", "ann?"]
    assert len({pseudonym(name, user) for name in ("t1", "t2") for user in users}) == 12
