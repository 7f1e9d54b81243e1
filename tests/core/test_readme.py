from manual import defined_in


def test_the_code_of_the_readme_runs():
    assert defined_in("README.md")["weights"]["kernel"][0, 0] < 0.91
