/** One row of the History page. */

/** @import {HistoryRecord} from "./api.js" */
import {
  createAlertNotice,
  createAvatar,
  createButton,
  createDecisionBadge,
  createTitleBlock,
} from "./components.js";
import { createRecordPlayButton, openCorrectionDialog, undoCorrection } from "./corrections.js";
import { createElement, createIcon, setChildren } from "./dom.js";
import { createScoreGauge } from "./meters.js";
import {
  explainVerdict,
  formatAlert,
  formatScore,
  formatSpeech,
  formatTime,
  summarizeVerdict,
} from "./text.js";

/** @param {HistoryRecord} record */
function describeChange({ kind, speaker, previous_name: previousName }) {
  if (kind === "enrollment") return `Enrolled ${speaker}`;
  if (kind === "rename") return `Renamed ${previousName} to ${speaker}`;
  return speaker === null ? "Forgot a speaker" : `Removed audio of ${speaker}`;
}

/** @param {HistoryRecord} record */
function createChangeRow(record) {
  const facts = [formatTime(record.time), record.client && `key ${record.client}`]
    .filter(Boolean)
    .join(" · ");
  const avatar = createAvatar(null, record.kind === "erasure" ? "trash" : "people");
  return createElement(
    "li",
    "record change",
    createElement("div", "row", avatar, createTitleBlock(describeChange(record), facts)),
  );
}

/** @param {HistoryRecord} record */
function createAlertRow(record) {
  const title = record.alerts.map(formatAlert).join(", ");
  const facts = [formatTime(record.time), record.stream, record.speaker && `claimed ${record.speaker}`];
  return createElement(
    "li",
    "record change alert",
    createElement(
      "div",
      "row",
      createAvatar(null, "alert"),
      createTitleBlock(title, facts.filter(Boolean).join(" · ")),
    ),
  );
}

/** @param {HistoryRecord} record */
function createExplanation(record) {
  const gauge = createScoreGauge();
  gauge.update(record.score, record.threshold);
  const facts = {
    Record: `${record.id} (${record.kind})`,
    Time: new Date(record.time).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" }),
    "Runner-up": record.runner_up && `${record.runner_up.speaker}, ${formatScore(record.runner_up.score)}`,
    Model: `${record.model} ${record.model_id}`,
    "Client key": record.client,
  };
  const items = Object.entries(facts).map(
    ([term, value]) =>
      value && createElement("div", {}, createElement("dt", "muted", term), createElement("dd", {}, value)),
  );
  return [
    createElement("p", {}, explainVerdict(record)),
    ...record.alerts.map(createAlertNotice),
    record.threshold !== null && gauge.element,
    createElement("dl", "facts", ...items),
  ];
}

/**
 * @param {HistoryRecord} record
 * @param {{refresh: () => Promise<void>, onSelect: (record: HistoryRecord, isSelected: boolean) => void}} callbacks
 */
export function createRecordRow(record, { refresh, onSelect }) {
  if (record.kind === "alert") return createAlertRow(record);
  if (record.kind !== "stream" && record.kind !== "turn") return createChangeRow(record);
  const { id, corrected } = record;
  const panel = createElement("div", { className: "panel stack", hidden: true });
  const canCorrect = record.audio > 0 && record.speech > 0 && corrected === null;
  const checkbox = createElement("input", {
    type: "checkbox",
    disabled: !canCorrect,
    ariaLabel: `Select record ${id}`,
  });
  checkbox.onchange = () => onSelect(record, checkbox.checked);

  const toggle = createElement(
    "button",
    { className: "row disclosure", ariaExpanded: "false" },
    createAvatar(corrected ?? record.accepted_speaker),
    createTitleBlock(
      corrected ?? summarizeVerdict(record),
      `${formatTime(record.time)} · ${record.stream} · ${formatSpeech(record.speech)}`,
    ),
    corrected === null
      ? createDecisionBadge(record.decision)
      : createElement("span", "badge corrected", "Corrected"),
    createIcon("chevron"),
  );
  toggle.onclick = () => {
    panel.hidden = !panel.hidden;
    toggle.ariaExpanded = String(!panel.hidden);
    setChildren(
      panel,
      ...createExplanation(record),
      canCorrect &&
        createButton("Who was this?", () => openCorrectionDialog([record], refresh), { variant: "primary" }),
      corrected !== null && createButton("Undo correction", () => undoCorrection([record], refresh)),
    );
  };
  const row = createElement(
    "div",
    "row",
    createElement("label", "selector", checkbox),
    toggle,
    record.audio > 0 && createRecordPlayButton(record),
  );
  return createElement("li", "record", row, panel);
}
