/** The Speakers page: who is enrolled, and their recordings. */

/** @import {Recording, Speaker} from "./api.js" */
/** @import {Page} from "./main.js" */
import { sendRequest } from "./api.js";
import {
  confirmAction,
  createAvatar,
  createButton,
  createEmptyState,
  createField,
  createForm,
  createNameInput,
  createPageHeader,
  createSubmitButton,
  createTitleBlock,
  openDialog,
  runAction,
  showToast,
} from "./components.js";
import { createElement, createIcon, createListRenderer, setChildren, setText } from "./dom.js";
import { createPlayButton, stopPlayback } from "./player.js";
import { formatCount, formatSpeech } from "./text.js";
import { openEnrollDialog, openTestDialog } from "./voice-dialogs.js";

const MIN_SEARCHABLE_SPEAKER_COUNT = 10;
const MAX_LISTED_SPEAKER_COUNT = 100;
const MAX_POLLED_SPEAKER_COUNT = 1000;

/** @param {string} speaker @param {() => Promise<void>} refresh */
function openRenameDialog(speaker, refresh) {
  const nameInput = createNameInput(speaker);
  async function renameSpeaker() {
    await sendRequest("rename", { speaker, new_name: nameInput.value.trim() });
    dialog.close();
    await refresh();
  }
  const note = createElement("p", "muted", "Automations and claims that use the old name need the new one.");
  const actions = createElement("div", "actions", createSubmitButton("Rename"));
  const dialog = openDialog(
    `Rename ${speaker}`,
    createForm(renameSpeaker, note, createField("Name", nameInput), actions),
  );
  nameInput.select();
}

/** @param {string} speaker @param {string[]} tags @param {() => Promise<void>} refresh */
function openTagDialog(speaker, tags, refresh) {
  const tagInput = createElement("textarea", { value: tags.join("\n"), rows: 4, autofocus: true });
  async function saveTags() {
    const newTags = tagInput.value.split("\n").flatMap((line) => line.trim() || []);
    await sendRequest("tag", {
      speaker,
      add: newTags.filter((tag) => !tags.includes(tag)),
      remove: tags.filter((tag) => !newTags.includes(tag)),
    });
    dialog.close();
    await refresh();
  }
  const note = createElement(
    "p",
    "muted",
    "A stream can identify within a tag, or use one as its watch list.",
  );
  const actions = createElement("div", "actions", createSubmitButton("Save"));
  const dialog = openDialog(
    `Tags of ${speaker}`,
    createForm(saveTags, note, createField("Tags, one on each line", tagInput), actions),
  );
}

/** @param {string} speaker @param {() => Promise<void>} refresh */
function confirmForget(speaker, refresh) {
  const text = "This erases their recordings, their speaker model and their history. It cannot be undone.";
  confirmAction(`Forget ${speaker}?`, text, "Forget", async () => {
    stopPlayback();
    await sendRequest("forget", { speaker });
    showToast(`${speaker} is forgotten.`);
    await refresh();
  });
}

/** @param {string} speaker @param {Recording} recording @param {number} index @param {() => Promise<void>} refresh */
function createRecordingRow(speaker, { id, speech }, index, refresh) {
  const title = `recording ${index + 1}`;
  function confirmRemoval() {
    confirmAction(
      `Remove ${title}?`,
      `This erases it, and adapts the model of ${speaker} to the others.`,
      "Remove",
      async () => {
        await sendRequest("forget_recording", { speaker, recording: id });
        await refresh();
      },
    );
  }
  return createElement(
    "li",
    "row",
    createPlayButton(`Play ${title}`, () => sendRequest("recording_audio", { speaker, recording: id })),
    createTitleBlock(`Recording ${index + 1}`, formatSpeech(speech)),
    createButton("", confirmRemoval, {
      variant: "quiet square",
      icon: "trash",
      accessibleName: `Remove ${title}`,
    }),
  );
}

/** @param {string} name @param {() => Promise<void>} refresh */
function createSpeakerItem(name, refresh) {
  const subtitle = createElement("span");
  const tagList = createElement("span", "tags");
  /** @type {string[]} */
  let shownTags = [];
  const recordingList = createElement("ul", "clips");
  const actions = createElement(
    "div",
    "actions",
    createButton("Add a recording", () => openEnrollDialog(name, refresh), { icon: "plus" }),
    createButton("Tags", () => openTagDialog(name, shownTags, refresh)),
    createButton("Rename", () => openRenameDialog(name, refresh)),
    createButton("Forget", () => confirmForget(name, refresh), { variant: "danger" }),
  );
  const title = createTitleBlock(name, subtitle);
  title.append(tagList);
  const summary = createElement("summary", "row", createAvatar(name), title, createIcon("chevron"));
  const element = createElement(
    "details",
    "speaker",
    summary,
    createElement("div", "panel stack", recordingList, actions),
  );

  async function loadRecordings() {
    if (!element.open) return;
    const { recordings } = await sendRequest("recordings", { speaker: name });
    setChildren(
      recordingList,
      ...recordings.map((recording, index) => createRecordingRow(name, recording, index, refresh)),
    );
  }

  /** @param {Speaker} speaker */
  function update({ speech, recordings, band, enrolled, tags }) {
    if (tags.join("/") !== shownTags.join("/")) {
      shownTags = tags;
      setChildren(tagList, ...tags.map((tag) => createElement("span", "badge tag", tag)));
    }
    const date = new Date(enrolled).toLocaleDateString([], { dateStyle: "medium" }).replaceAll(" ", "\u00a0");
    const facts = [
      formatSpeech(speech),
      formatCount(recordings, "recording"),
      band === "telephone" && "telephone audio",
      date,
    ];
    const text = facts.filter(Boolean).join(" · ");
    if (subtitle.textContent === text) return;
    subtitle.textContent = text;
    runAction(recordingList, loadRecordings);
  }

  element.ontoggle = () => runAction(recordingList, loadRecordings);
  return { element, update };
}

/** @returns {Page} */
export function createSpeakersPage() {
  const list = createElement("div", { className: "card list", hidden: true });
  const renderSpeakers = createListRenderer(
    list,
    (/** @type {Speaker} */ speaker) => speaker.name,
    (speaker) => createSpeakerItem(speaker.name, refresh),
  );
  const tryButton = createButton("Try a voice", openTestDialog, { icon: "microphone" });
  const enrollButton = createButton("Enroll a speaker", () => openEnrollDialog(null, refresh), {
    variant: "primary",
    icon: "plus",
  });
  const emptyState = createEmptyState(
    "people",
    "Nobody is enrolled yet",
    "Choose Enroll a speaker to record a voice here. With a voice assistant, it is more accurate to talk to it as usual, and then label those commands.",
    createElement("a", { className: "button", href: "#history" }, "Label commands in History"),
  );
  emptyState.hidden = true;

  /** @type {Speaker[]} */
  let speakers = [];
  const searchInput = createElement("input", { type: "search", oninput: showSpeakers });
  const searchField = createField("Search names and tags", searchInput);
  const omissionNote = createElement("p", "muted");
  searchField.hidden = true;

  function showSpeakers() {
    const query = searchInput.value.trim().toLowerCase();
    const matches = speakers.filter(({ name, tags }) =>
      [name, ...tags].some((text) => text.toLowerCase().includes(query)),
    );
    const listed = matches.slice(0, MAX_LISTED_SPEAKER_COUNT);
    renderSpeakers(listed);
    list.hidden = listed.length === 0;
    searchField.hidden = speakers.length < MIN_SEARCHABLE_SPEAKER_COUNT && !query;
    omissionNote.hidden = listed.length === speakers.length;
    setText(omissionNote, `Showing ${listed.length} of ${formatCount(speakers.length, "speaker")}.`);
    tryButton.disabled = speakers.length === 0;
    emptyState.hidden = speakers.length > 0;
  }

  async function refresh() {
    ({ speakers } = await sendRequest("speakers"));
    showSpeakers();
  }

  return {
    children: [
      createPageHeader("Speakers", "The voices that spkd knows.", tryButton, enrollButton),
      searchField,
      list,
      omissionNote,
      emptyState,
    ],
    // A long list costs the daemon too much to poll, so it is read again only after a change made here.
    refresh: () => (speakers.length > MAX_POLLED_SPEAKER_COUNT ? Promise.resolve() : refresh()),
  };
}
