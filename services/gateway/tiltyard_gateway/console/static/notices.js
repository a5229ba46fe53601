// Two notices stay at the top of the window: one for the connection, and one for the last action.

const connection = document.getElementById("connection");
const notice = document.getElementById("notice");

/** Shows why the page is out of date, or with no text hides that. */
export function showConnection(text = "") {
  if (connection.textContent !== text) connection.textContent = text;
  connection.hidden = !text;
}

export function showNotice(text, { kind = "problem", label = "Dismiss", action } = {}) {
  notice.className = `card row ${kind}`;
  notice.querySelector("p").textContent = text;
  const button = notice.querySelector("button");
  button.textContent = label;
  button.onclick = () => {
    hideNotice();
    action?.();
  };
  notice.hidden = false;
}

export function hideNotice() {
  notice.hidden = true;
}
