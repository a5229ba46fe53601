// Tabs share one cookie, so each follows a sign-in or a sign-out in another.

import { request, SIGN_IN } from "./gateway.js";
import { forgetAll } from "./storage.js";

export const SESSION = "/console/session";
/** This is the token's name. It is empty if the gateway has no tokens, and undefined if unknown. */
export const viewer = document.body.dataset.viewer;

/** Leaves for the sign-in page, which leads back here. The drafts hear of it first. */
export function askForSignIn() {
  dispatchEvent(new Event("signing-in"));
  const then = location.pathname + location.search;
  location.replace(`${SIGN_IN}?${new URLSearchParams({ then })}`);
}

/** Leaves this page, and says so, if the answer shows that its viewer is no longer signed in. */
export function leaveIfViewerChanged({ signedOut, page }) {
  if (signedOut) askForSignIn();
  else if (page && page.body.dataset.viewer !== viewer) location.reload();
  else return false;
  return true;
}

async function goOnIfSignedIn(form) {
  const then = new URL(form.elements.then.value, location.origin);
  const ours = then.origin === location.origin && then.pathname !== SIGN_IN;
  if (ours && (await request(SESSION)).page) location.replace(then);
}

export function followOtherTabs() {
  const tabs = new BroadcastChannel("viewer");
  const signIn = document.getElementById("sign-in");
  tabs.onmessage = async ({ data }) => {
    if (data === viewer) return;
    if (signIn) goOnIfSignedIn(signIn);
    else if (viewer !== undefined) leaveIfViewerChanged(await request(SESSION));
  };
  tabs.postMessage(viewer);
  // A link from another site arrives without the cookie, though the browser has it.
  if (signIn && new URLSearchParams(location.search).has("then")) goOnIfSignedIn(signIn);
  document.getElementById("sign-out")?.addEventListener("submit", forgetAll);
}
