// Copy buttons. Plain HTTP to another machine has no clipboard API, but the older copy command works there.

import { fill, h } from "./dom.js";

const NOTICE_MILLISECONDS = 1500;

function byCommand(text) {
  const focused = document.activeElement;
  const area = h("textarea", { value: text, readOnly: true, style: { position: "fixed", top: "0", opacity: "0" } });
  document.body.append(area);
  area.select();
  const copied = document.execCommand("copy");
  area.remove();
  focused?.focus({ preventScroll: true });
  return copied;
}

/** Makes a button copy what `text()` gives. Where the browser allows neither way, the text is offered in a dialog. */
export function copies(button, text) {
  const label = button.textContent;
  button.onclick = async () => {
    const value = text();
    const copied = navigator.clipboard && (await navigator.clipboard.writeText(value).then(() => true, () => false));
    if (!copied && !byCommand(value)) return prompt("The browser did not copy this. Copy it from here.", value);
    fill(button, "Copied");
    setTimeout(fill, NOTICE_MILLISECONDS, button, label);
  };
  return button;
}
