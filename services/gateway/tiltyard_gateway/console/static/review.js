// A form with `data-review` shows in #review what the gateway makes of it, as it is filled.

import { post } from "./gateway.js";
import { refresh } from "./live.js";
import { morph } from "./morph.js";

const RETRY_SECONDS = 2;
const TIMEOUT_SECONDS = 10;

export function reviewWhileTyping() {
  const form = document.querySelector("[data-review]");
  if (!form) return;
  const review = document.getElementById("review");
  let stale = false;
  let asking = false;

  // One request is in flight at a time, and the last one has the form's final text.
  async function update() {
    stale = true;
    if (asking) return;
    asking = true;
    while (stale) {
      stale = false;
      const { page } = await post(form.dataset.review, form, null, { seconds: TIMEOUT_SECONDS });
      review.classList.toggle("stale", !page);
      if (page) {
        morph(review, page.getElementById("review"));
      } else {
        stale = true;
        refresh();
        await new Promise((resolve) => setTimeout(resolve, RETRY_SECONDS * 1000));
      }
    }
    asking = false;
  }
  form.addEventListener("input", update);
  form.addEventListener("change", update);
}
