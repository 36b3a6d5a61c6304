/** Labels the history's audio with a speaker, which enrolls it. */

/** @import {HistoryRecord} from "./api.js" */
import { getSpeechLimits, sendRequest } from "./api.js";
import {
  createAvatar,
  createButton,
  createField,
  createForm,
  createNameInput,
  createSubmitButton,
  createTitleBlock,
  offerForcedEnrollment,
  openDialog,
  showToast,
} from "./components.js";
import { createElement } from "./dom.js";
import { createPlayButton } from "./player.js";
import { formatCount, formatSpeech, formatTime } from "./text.js";
import { describeEnrollment } from "./voice-dialogs.js";

const MAX_SPEAKER_BUTTON_COUNT = 20;

/** @param {HistoryRecord[]} records */
export function summarizeRecords(records) {
  const speechSeconds = records.reduce((sum, record) => sum + Math.min(record.speech, record.audio), 0);
  return `${formatCount(records.length, "command")} · ${formatSpeech(speechSeconds)}`;
}

/** @param {HistoryRecord} record */
export function createRecordPlayButton({ id }) {
  return createPlayButton(`Play record ${id}`, () => sendRequest("history_audio", { record: id }));
}

/** @param {HistoryRecord[]} records @param {() => Promise<void>} refresh */
export async function undoCorrection(records, refresh) {
  await sendRequest("undo_correction", { records: records.map((record) => record.id) });
  showToast("The correction is undone.");
  await refresh();
}

/** @param {HistoryRecord[]} records @param {string} speaker @param {() => Promise<void>} refresh */
export function correctRecords(records, speaker, refresh) {
  async function sendCorrection(options = {}) {
    const fields = { records: records.map((record) => record.id), speaker, existing: "add", ...options };
    const verdict = await sendRequest("correct", fields);
    showToast(
      describeEnrollment(verdict),
      createButton("Undo", () => undoCorrection(records, refresh)),
    );
    await refresh();
  }
  return sendCorrection().catch((error) =>
    offerForcedEnrollment(error, () => sendCorrection({ force: true })),
  );
}

/** @param {HistoryRecord[]} records @param {() => Promise<void>} refresh */
export async function openCorrectionDialog(records, refresh) {
  const { speakers } = await sendRequest("speakers");
  const includedRecords = new Set(records);
  const summary = createElement("p", "muted", summarizeRecords(records));

  /** @param {HistoryRecord} record */
  function createClipRow(record) {
    const checkbox = createElement("input", {
      type: "checkbox",
      checked: true,
      ariaLabel: `Include record ${record.id}`,
    });
    checkbox.onchange = () => {
      if (checkbox.checked) includedRecords.add(record);
      else includedRecords.delete(record);
      summary.textContent = summarizeRecords([...includedRecords]);
    };
    const title = createTitleBlock(
      formatTime(record.time),
      `${record.stream} · ${formatSpeech(record.speech)}`,
    );
    return createElement("li", "row", createRecordPlayButton(record), title, records.length > 1 && checkbox);
  }

  /** @param {string} speaker */
  async function applyLabel(speaker) {
    if (includedRecords.size === 0) throw new Error("select at least one command");
    await correctRecords([...includedRecords], speaker, () => {
      dialog.close();
      return refresh();
    });
  }

  const isListComplete = speakers.length <= MAX_SPEAKER_BUTTON_COUNT;
  const bestMatches = new Set(records.map((record) => record.best_match?.speaker));
  const choices = isListComplete ? speakers : speakers.filter(({ name }) => bestMatches.has(name));
  const speakerButtons = choices.map(({ name }) => {
    const button = createButton(name, () => applyLabel(name), {
      variant: "person",
      accessibleName: `That was ${name}`,
    });
    button.prepend(createAvatar(name));
    return button;
  });
  const nameInput = createNameInput();
  nameInput.autofocus = choices.length === 0;
  const dialog = openDialog(
    "Who was this?",
    records.length > 1 && summary,
    createElement("ul", "clips scrollable", ...records.map(createClipRow)),
    choices.length > 0 && createElement("div", "choices", ...speakerButtons),
    createForm(
      () => applyLabel(nameInput.value.trim()),
      createElement(
        "div",
        "inline-form",
        createField(isListComplete ? "Someone new" : "Another name", nameInput),
        createSubmitButton("Enroll"),
      ),
      createElement("p", "muted", `A new speaker needs ${getSpeechLimits().min_new} s of speech in all.`),
    ),
  );
}
