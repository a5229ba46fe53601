// What is typed into a form is kept as a draft, and put back when its page is loaded again.

import { KEY_FIELD } from "./morph.js";
import { showNotice } from "./notices.js";
import { forget, load, save } from "./storage.js";

const returned = ["back_forward", "reload"].includes(
  performance.getEntriesByType("navigation")[0]?.type,
);

const hasDraft = (form) => form?.matches("main form:not(#sign-in, [data-conversation] *)");
const posts = (form) => form.getAttribute("method") === "post";
const keyOf = (form) => `draft ${location.pathname}${location.search} ${form.getAttribute("action")}`;
const fieldsOf = (form) => [
  ...form.querySelectorAll(":is(input, select, textarea)[name]:not([type=hidden], [type=password])"),
];
const propertyOf = (field) => (field.type === "checkbox" ? "checked" : "value");
const requestKey = (form) => form.querySelector(`[name=${KEY_FIELD}]`);

/** A draft that was `sent` comes back only with Back, and not on a new visit. */
export function saveDraft(form, { sent = false } = {}) {
  const values = fieldsOf(form).map((field) => [field.name, field[propertyOf(field)]]);
  // The idempotency key is kept too, in case the form was posted and the answer got lost.
  if (values.length) save(keyOf(form), { values, sent, key: requestKey(form)?.value });
}

export function discardDraft(form) {
  form.reset();
  form.dispatchEvent(new Event("change"));
  forget(keyOf(form));
}

function restore(form) {
  const draft = load(keyOf(form));
  // A filter's draft serves once: later it would not match the rows beneath it.
  if (!posts(form) || (draft?.sent && !returned)) forget(keyOf(form));
  if (!draft || (draft.sent && !returned)) return;
  if (draft.key && requestKey(form)) requestKey(form).value = draft.key;
  const values = new Map(draft.values);
  const changed = fieldsOf(form).filter(
    (field) => values.has(field.name) && field[propertyOf(field)] !== values.get(field.name),
  );
  for (const field of changed) {
    field[propertyOf(field)] = values.get(field.name);
    field.closest("details")?.toggleAttribute("open", true);
  }
  if (!changed.length) return;
  form.dispatchEvent(new Event("change"));
  if (posts(form) && !draft.sent) {
    const options = { kind: "notice", label: "Discard it", action: () => discardDraft(form) };
    showNotice("The form has what you typed earlier.", options);
  }
}

export function keepDrafts() {
  const forms = () => [...document.forms].filter(hasDraft);
  for (const form of forms()) {
    // Else the browser would put values back too, at a time of its own.
    if (posts(form)) form.autocomplete = "off";
    restore(form);
  }
  document.addEventListener("input", ({ target: { form } }) => {
    if (hasDraft(form) && posts(form)) saveDraft(form);
  });
  addEventListener("signing-in", () => {
    for (const form of forms()) if (!posts(form)) saveDraft(form);
  });
}
