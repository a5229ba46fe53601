// Forms are posted without leaving the page, so that a refusal or a lost connection loses nothing.

import { discardDraft, saveDraft } from "./drafts.js";
import { post, request } from "./gateway.js";
import { refresh } from "./live.js";
import { KEY_FIELD, morph } from "./morph.js";
import { hideNotice, showNotice } from "./notices.js";
import { askForSignIn } from "./session.js";

const TIMEOUT_SECONDS = 30;

function renewKey(form) {
  const field = form.querySelector(`[name=${KEY_FIELD}]`);
  if (field) field.value = crypto.getRandomValues(new Uint32Array(4)).join("-");
}

async function send(form, button) {
  hideNotice();
  form.ariaBusy = "true";
  const answer = await post(form.action, form, button, { seconds: TIMEOUT_SECONDS });
  // Without an answer it may have taken effect, so the next try must have the same key.
  if (answer.answered) renewKey(form);
  const leaves = answer.redirected && answer.url.pathname !== location.pathname;
  saveDraft(form, { sent: answer.redirected });
  if (leaves) return location.assign(answer.url);
  // The gateway leads back to this page without its query, which holds the viewer's choices.
  if (answer.redirected && answer.url.search !== location.search) {
    answer.page = (await request(location.href, { seconds: TIMEOUT_SECONDS })).page ?? answer.page;
  }
  form.ariaBusy = null;
  if (answer.signedOut) return askForSignIn();
  if (answer.problem) {
    showNotice(answer.problem + (answer.answered ? "" : " It is safe to send this again."));
  } else {
    morph(document.getElementById("main"), answer.page.getElementById("main"));
    if (answer.redirected) discardDraft(form);
    else showProblems();
  }
  refresh();
}

function showProblems() {
  const invalid = document.querySelectorAll("main [aria-invalid]");
  for (const field of invalid) field.closest("details")?.toggleAttribute("open", true);
  if (invalid.length) invalid[0].focus();
  else document.querySelector("main [role=alert]")?.scrollIntoView({ block: "center" });
}

export function postFormsInPlace() {
  document.addEventListener("submit", (event) => {
    const form = event.target;
    if (event.defaultPrevented || !form.matches("main form[method=post]:not(#sign-in)")) return;
    event.preventDefault();
    if (!form.ariaBusy) send(form, event.submitter);
  });
  // The first click may have put another button under the pointer, such as the one that undoes it.
  document.addEventListener("click", (event) => {
    if (event.detail > 1 && event.target.closest("button, a.button")) event.preventDefault();
  });
  document.addEventListener("keydown", (event) => {
    if (event.repeat && event.key === "Enter" && event.target.matches("button, input")) {
      event.preventDefault();
    }
  });
}
