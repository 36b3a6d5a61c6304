/** The History page: unlabelled commands grouped by voice, then all records. */

/** @import {HistoryRecord} from "./api.js" */
/** @import {Page} from "./main.js" */
import { sendRequest } from "./api.js";
import {
  createButton,
  createEmptyState,
  createField,
  createPageHeader,
  createTitleBlock,
  runAction,
} from "./components.js";
import {
  correctRecords,
  createRecordPlayButton,
  openCorrectionDialog,
  summarizeRecords,
} from "./corrections.js";
import { createElement, createListRenderer, setChildren } from "./dom.js";
import { createRecordRow } from "./history-records.js";
import { formatCount } from "./text.js";

const PAGE_RECORD_COUNT = 50;
const MAX_RECORD_COUNT = 1000;
const MAX_GROUP_COUNT = 6;

/** The enrolled speaker who was the likely best match of most of the records. @param {HistoryRecord[]} records */
function suggestSpeaker(records) {
  const names = records.flatMap(({ best_match: match }) => (match && match.score > 0 ? match.speaker : []));
  return names.find((name) => names.filter((other) => other === name).length > records.length / 2);
}

/** @param {HistoryRecord[]} records @param {() => Promise<void>} refresh */
function createGroupCard(records, refresh) {
  const speaker = suggestSpeaker(records);
  const title = createTitleBlock(
    speaker ? `Sounds like ${speaker}` : "Unlabelled voice",
    summarizeRecords(records),
  );
  const actions = createElement(
    "div",
    "actions",
    speaker &&
      createButton(`That was ${speaker}`, () => correctRecords(records, speaker, refresh), {
        variant: "primary",
      }),
    createButton(speaker ? "Review" : "Who was this?", () => openCorrectionDialog(records, refresh)),
  );
  return createElement(
    "article",
    "card group",
    createElement("div", "row", records[0] && createRecordPlayButton(records[0]), title),
    actions,
  );
}

function createGroupSection(/** @type {() => Promise<void>} */ refresh) {
  const grid = createElement("div", "grid compact");
  const element = createElement(
    "section",
    { className: "stack", hidden: true },
    createElement("h2", {}, "Voices to label"),
    grid,
  );
  const renderGroups = createListRenderer(grid, JSON.stringify, (records) => ({
    element: createGroupCard(records, refresh),
  }));
  async function loadGroups() {
    const { groups } = await sendRequest("history_groups");
    renderGroups(groups.slice(0, MAX_GROUP_COUNT));
    element.hidden = groups.length === 0;
  }
  return { element, loadGroups };
}

/** @param {Record<string, string>} labels By value. */
function createOptions(labels) {
  return Object.entries(labels).map(([value, label]) => new Option(label, value));
}

/** @param {() => unknown} onChange */
function createFilters(onChange) {
  const decisions = { "": "All", accept: "Accepted", undecided: "Undecided", reject: "Rejected" };
  const decisionSelect = createElement("select", {}, ...createOptions(decisions));
  const [speakerSelect, streamSelect] = [createElement("select"), createElement("select")];
  const fields = [
    createField("Decision", decisionSelect),
    createField("Speaker", speakerSelect),
    createField("Stream", streamSelect),
  ];
  const element = createElement(
    "div",
    { className: "filters", role: "search", onchange: onChange },
    ...fields,
  );

  /** Keeps the options that it has, so that a filter does not hide its own alternatives.
   * @param {HTMLSelectElement} select @param {(string | null)[]} names */
  function addOptions(select, names) {
    for (const name of new Set(["", ...names])) {
      const isListed = [...select.options].some((option) => option.value === name);
      if (name !== null && !isListed) select.add(new Option(name || "All", name));
    }
  }
  return {
    element,
    getValues: () => ({
      decision: decisionSelect.value || null,
      speaker: speakerSelect.value || null,
      stream: streamSelect.value || null,
    }),
    /** @param {HistoryRecord[]} records */
    updateOptions(records) {
      addOptions(
        speakerSelect,
        records.map((record) => record.corrected ?? record.speaker),
      );
      addOptions(
        streamSelect,
        records.map((record) => record.stream),
      );
    },
  };
}

/** @param {number} days @param {boolean} isFiltered */
function createNoRecordsState(days, isFiltered) {
  if (isFiltered)
    return createEmptyState("clock", "No records match", "Set the filters to All to see every record.");
  if (days > 0)
    return createEmptyState(
      "clock",
      "Nothing is recorded yet",
      "Talk to your voice assistant. Each command appears here, with the reason for its verdict.",
    );
  const text =
    "Turn it on to see why a command was not named, and to correct it. Add this to `spkd.toml`, and restart the daemon.";
  return createEmptyState(
    "clock",
    "History is off",
    text,
    createElement("pre", {}, "[history]\ndays = 14\naudio = true"),
  );
}

/** @returns {Page} */
export function createHistoryPage() {
  /** @type {Map<number, HistoryRecord>} */
  const selectedRecords = new Map();
  let limit = PAGE_RECORD_COUNT;
  let latestRequestNumber = 0;
  let renderedState = "";
  let groupedState = "";

  /** @param {HistoryRecord} record @param {boolean} isSelected */
  function onSelect(record, isSelected) {
    if (isSelected) selectedRecords.set(record.id, record);
    else selectedRecords.delete(record.id);
    showSelection();
  }

  function showSelection() {
    selectionBar.hidden = selectedRecords.size === 0;
    selectionSummary.textContent = `${selectedRecords.size} selected`;
  }

  /** @param {HistoryRecord[]} records */
  function showRecords(records) {
    renderRecords(records);
    selectedRecords.clear();
    records.forEach((record, index) => {
      if (list.children[index]?.querySelector(":checked")) selectedRecords.set(record.id, record);
    });
    showSelection();
    list.hidden = records.length === 0;
    moreButton.hidden = records.length < limit || limit >= MAX_RECORD_COUNT;
    filters.updateOptions(records);
  }

  async function refresh() {
    const requestNumber = ++latestRequestNumber;
    const filterValues = filters.getValues();
    const reply = await sendRequest("history", { ...filterValues, limit });
    const state = JSON.stringify([filterValues, limit, reply]);
    if (requestNumber !== latestRequestNumber) return;
    // Grouping can take seconds, and must not delay the list.
    if (state !== groupedState) {
      runAction(groups.element, () => {
        groupedState = state;
        return groups.loadGroups();
      });
    }
    if (state === renderedState) return;
    renderedState = state;
    const { records, days, audio } = reply;
    const isFiltered = Object.values(filterValues).some(Boolean);
    showRecords(records);
    setChildren(emptyContainer, records.length === 0 && createNoRecordsState(days, isFiltered));
    recordSection.hidden = records.length === 0 && !isFiltered;
    const audioNote = audio
      ? "with their audio"
      : "without audio. To play and correct them, set audio = true under [history]";
    retentionNote.textContent =
      days > 0
        ? `Records are kept for ${formatCount(days, "day")}, ${audioNote}.`
        : "History is off. To record again, set days under [history] and restart the daemon.";
  }

  function showMoreRecords() {
    limit += PAGE_RECORD_COUNT;
    return refresh();
  }

  const list = createElement("ul", "card list");
  const renderRecords = createListRenderer(list, JSON.stringify, (record) => ({
    element: createRecordRow(record, { refresh, onSelect }),
  }));
  const groups = createGroupSection(refresh);
  const filters = createFilters(() => refresh().catch(() => {}));
  const moreButton = createButton("Show older records", showMoreRecords);
  const [emptyContainer, retentionNote, selectionSummary] = [
    createElement("div"),
    createElement("p", "muted"),
    createElement("span"),
  ];
  const labelButton = createButton(
    "Who was this?",
    () => openCorrectionDialog([...selectedRecords.values()], refresh),
    { variant: "primary" },
  );
  const selectionBar = createElement(
    "div",
    { className: "selection-bar", hidden: true },
    selectionSummary,
    labelButton,
  );
  const recordSection = createElement(
    "section",
    { className: "stack", hidden: true },
    createElement(
      "div",
      "section-header",
      createElement("div", {}, createElement("h2", {}, "Records"), retentionNote),
      filters.element,
    ),
    list,
    moreButton,
  );
  const header = createPageHeader("History", "Why each command got its verdict.");
  return { children: [header, groups.element, recordSection, emptyContainer, selectionBar], refresh };
}
