// A key votes only once the voter has moved to the ballot, so that stray typing is never a vote.

export function voteByKey() {
  document.addEventListener("keydown", (event) => {
    const ballot = document.getElementById("ballot");
    if (!ballot || event.repeat || event.isComposing) return;
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (event.key === "Escape") {
      getSelection().removeAllRanges();
      return ballot.querySelector("h2").focus();
    }
    // A click on the heading focuses it too, but that may be the start of a selection.
    if (!event.target.matches("#ballot :is(h2, button)") || !getSelection().isCollapsed) return;
    const buttons = [...ballot.querySelectorAll("[aria-keyshortcuts]")];
    const button = buttons.find((each) => each.ariaKeyShortcuts === event.key.toLowerCase());
    if (!button) return;
    event.preventDefault();
    button.click();
  });
}
