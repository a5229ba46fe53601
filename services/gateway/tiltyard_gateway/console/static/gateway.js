// Every request to the gateway is short, and is answered with a page. None stays open, because a
// browser gives all its tabs six connections to one host.

export const SIGN_IN = "/console/sign-in";
const UNREACHABLE = "The gateway does not answer.";

/**
 * Resolves to the answer's `page` and final `url`, or to a `problem` in words.
 * `signedOut` says that the gateway wants a token, and `answered` that it has dealt with the request.
 */
export async function request(url, { seconds, ...options } = {}) {
  let response, page;
  try {
    const signal = seconds ? AbortSignal.timeout(seconds * 1000) : null;
    response = await fetch(url, { signal, ...options });
    page = new DOMParser().parseFromString(await response.text(), "text/html");
  } catch {
    return { problem: UNREACHABLE };
  }
  // Anything else is a proxy's page.
  if (!page.querySelector("main#main")) return { problem: UNREACHABLE };
  const reached = new URL(response.url);
  if (reached.pathname === SIGN_IN) return { signedOut: true, problem: "You are signed out." };
  if (page.getElementById("refusal")) {
    const sentences = [...page.querySelectorAll("#refusal p")].map((each) => each.textContent);
    return { problem: sentences.join(" "), answered: response.status < 500 };
  }
  return { page, url: reached, redirected: response.redirected, answered: true };
}

export function post(url, form, button, options) {
  const body = new URLSearchParams(new FormData(form, button));
  return request(url, { method: "POST", body, ...options });
}
