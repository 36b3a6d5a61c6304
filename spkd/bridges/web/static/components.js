/** The elements that several pages use. */

/** @import {Alert, Decision} from "./api.js" */
/** @import {Child} from "./dom.js" */
import { ApiError } from "./api.js";
import { createElement, createIcon, getElement, setChildren } from "./dom.js";
import { formatAlert, formatError, formatProblem } from "./text.js";

const TOAST_DURATION_MS = 10_000;
/** @type {Record<Decision, string>} */
const DECISION_LABELS = { accept: "Accepted", reject: "Rejected", undecided: "Undecided" };

/** Renders `backticks` in a fixed text or a daemon's message as code. @param {string} text */
export function renderCodeSpans(text) {
  return text.split("`").map((part, index) => (index % 2 ? createElement("code", {}, part) : part));
}

/**
 * Ignores clicks while `action` runs, and shows its error.
 * @param {string} label @param {() => unknown} action
 * @param {{variant?: string, icon?: string, accessibleName?: string}} options
 */
export function createButton(label, action, { variant = "", icon, accessibleName } = {}) {
  const properties = { type: /** @type {const} */ ("button"), className: `button ${variant}` };
  const button = createElement(
    "button",
    properties,
    icon && createIcon(icon),
    label && createElement("span", {}, label),
  );
  button.ariaLabel = accessibleName ?? null;
  button.onclick = () => runAction(button, action);
  return button;
}

/** @param {HTMLElement} control @param {() => unknown} action */
export async function runAction(control, action) {
  if (control.ariaBusy) return;
  const errorElement = control.closest("dialog")?.querySelector(".error");
  errorElement?.replaceChildren();
  control.ariaBusy = "true";
  try {
    await action();
  } catch (error) {
    if (errorElement?.isConnected) setChildren(errorElement, ...renderCodeSpans(formatError(error)));
    else showToast(formatError(error));
  } finally {
    control.ariaBusy = null;
  }
}

/** @param {() => unknown} action @param {Child[]} children */
export function createForm(action, ...children) {
  const form = createElement("form", "stack", ...children);
  form.onsubmit = (event) => {
    event.preventDefault();
    runAction(form, action);
  };
  return form;
}

/** @param {string} label */
export function createSubmitButton(label) {
  return createElement("button", "button primary", label);
}

/** @param {string} label @param {HTMLElement} control */
export function createField(label, control) {
  return createElement("label", "field", createElement("span", {}, label), control);
}

export function createNameInput(value = "") {
  return createElement("input", {
    value,
    required: true,
    maxLength: 64,
    autocomplete: "off",
    autofocus: true,
  });
}

/** @param {string | null} name @param {string} icon Shown without a name. */
export function createAvatar(name, icon = "question") {
  const avatar = createElement("span", { className: "avatar", ariaHidden: "true" });
  if (name === null) {
    avatar.append(createIcon(icon));
  } else {
    const hash = [...name].reduce((sum, character) => (sum * 31 + (character.codePointAt(0) ?? 0)) % 997, 0);
    avatar.classList.add("named");
    avatar.style.setProperty("--hue", String((hash * 137) % 360));
    avatar.append([...name][0]?.toUpperCase() ?? "");
  }
  return avatar;
}

/** @param {Decision} decision */
export function createDecisionBadge(decision) {
  return createElement("span", `badge ${decision}`, DECISION_LABELS[decision]);
}

/** @param {Alert} alert */
export function createAlertNotice(alert) {
  return createElement("p", "alert-notice", createIcon("alert"), formatAlert(alert));
}

/** @param {Child} title @param {Child} subtitle */
export function createTitleBlock(title, subtitle) {
  return createElement(
    "span",
    "title-block",
    createElement("strong", {}, title),
    createElement("span", "muted", subtitle),
  );
}

/** @param {string} title @param {string} description @param {Child[]} actions */
export function createPageHeader(title, description, ...actions) {
  const text = createElement(
    "div",
    {},
    createElement("h1", { tabIndex: -1 }, title),
    createElement("p", "muted", description),
  );
  return createElement(
    "div",
    "page-header",
    text,
    actions.length > 0 && createElement("div", "actions", ...actions),
  );
}

/** @param {string} icon @param {string} title @param {string} text @param {Child[]} children */
export function createEmptyState(icon, title, text, ...children) {
  const paragraph = createElement("p", "muted", ...renderCodeSpans(text));
  return createElement(
    "div",
    "card empty",
    createAvatar(null, icon),
    createElement("h2", {}, title),
    paragraph,
    ...children,
  );
}

/** Opens a modal dialog, which is removed when it closes. @param {string} title @param {Child[]} children */
export function openDialog(title, ...children) {
  const options = { variant: "quiet square", icon: "close", accessibleName: "Close" };
  const closeButton = createButton("", () => dialog.close(), options);
  const dialog = createElement(
    "dialog",
    { ariaLabel: title },
    createElement("header", {}, createElement("h2", {}, title), closeButton),
    createElement("p", { className: "error", role: "alert" }),
    ...children,
  );
  dialog.addEventListener("close", () => dialog.remove());
  document.body.appendChild(dialog).showModal();
  return dialog;
}

/** @param {string} title @param {string} text @param {string} label @param {() => Promise<void>} action */
export function confirmAction(title, text, label, action) {
  const cancelButton = createButton("Cancel", () => dialog.close());
  const confirmButton = createButton(label, () => action().then(() => dialog.close()), {
    variant: "primary danger",
  });
  cancelButton.autofocus = true;
  const dialog = openDialog(
    title,
    createElement("p", "muted", text),
    createElement("div", "actions", cancelButton, confirmButton),
  );
}

/**
 * If `error` refuses a second voice, offers to override that. Any other error is thrown again.
 * @param {unknown} error @param {() => Promise<void>} enrollWithForce
 */
export function offerForcedEnrollment(error, enrollWithForce) {
  if (!(error instanceof ApiError && error.code === "second_voice")) throw error;
  const advice = "Nothing was stored. If you enroll it anyway, spkd may accept both voices under one name.";
  confirmAction(
    "Is this all one person?",
    `${formatProblem(error.message)} ${advice}`,
    "Enroll anyway",
    enrollWithForce,
  );
}

/** @param {string} text @param {Child} action */
export function showToast(text, action = null) {
  const toast = createElement("div", "toast", createElement("span", {}, text), action);
  getElement("toast").replaceChildren(toast);
  setTimeout(() => toast.remove(), TOAST_DURATION_MS);
}
