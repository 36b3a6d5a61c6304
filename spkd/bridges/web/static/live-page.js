/** The Live page: a card for each stream. */

/** @import {LiveSnapshot, StreamView} from "./api.js" */
/** @import {Page} from "./main.js" */
import {
  createAlertNotice,
  createAvatar,
  createButton,
  createDecisionBadge,
  createEmptyState,
  createPageHeader,
} from "./components.js";
import { createElement, createListRenderer, setChildren, setText } from "./dom.js";
import { createLevelMeter, createScoreGauge } from "./meters.js";
import { explainReason, formatOutcome, formatSpeech } from "./text.js";
import { openTestDialog } from "./voice-dialogs.js";

/** @param {StreamView} stream */
function formatHeadline(stream) {
  if (stream.state === "ended")
    return stream.decision === "accept" ? `Was ${stream.speaker}` : formatOutcome(stream);
  if (stream.reason === "enrolling") return "Enrolling";
  if (stream.decision === "undecided") return stream.state === "stalled" ? "No audio" : "Listening";
  return stream.decision === "accept" ? `${stream.speaker} is talking` : formatOutcome(stream);
}

/** @param {StreamView} stream */
function createStreamCard({ stream: name }) {
  const [state, avatar, badge] = [
    createElement("span", "state"),
    createElement("span"),
    createElement("span"),
  ];
  const headline = createElement("strong", { className: "headline", role: "status" });
  const explanation = createElement("span", "muted");
  const alertList = createElement("div", { className: "alerts", role: "alert" });
  const [gauge, levelMeter] = [createScoreGauge(), createLevelMeter()];
  const element = createElement(
    "article",
    { className: "card stream", ariaLabel: name },
    createElement("header", {}, createElement("h2", {}, name), state, badge),
    createElement("div", "row", avatar, createElement("span", "title-block", headline, explanation)),
    alertList,
    gauge.element,
    levelMeter.element,
  );
  let [identity, shownAlerts] = ["", "[]"];

  /** @param {StreamView} stream */
  function update(stream) {
    const hasEnded = stream.state === "ended";
    const acceptedSpeaker = stream.decision === "accept" ? stream.speaker : null;
    if (identity !== `${stream.decision}/${acceptedSpeaker}`) {
      identity = `${stream.decision}/${acceptedSpeaker}`;
      setChildren(
        avatar,
        createAvatar(acceptedSpeaker, stream.decision === "reject" ? "question" : "activity"),
      );
      setChildren(badge, createDecisionBadge(stream.decision));
    }
    if (shownAlerts !== JSON.stringify(stream.alerts)) {
      shownAlerts = JSON.stringify(stream.alerts);
      setChildren(alertList, ...stream.alerts.map(createAlertNotice));
    }
    Object.assign(element.dataset, { state: stream.state, decision: stream.decision });
    setText(state, stream.claim ? `${stream.state}, claims ${stream.claim}` : stream.state);
    setText(headline, formatHeadline(stream));
    const trouble = stream.state === "stalled" && stream.trouble;
    setText(
      explanation,
      `${explainReason(trouble || stream.reason)}${hasEnded ? ` ${formatSpeech(stream.speech)}.` : ""}`,
    );
    gauge.update(stream.score, stream.threshold, stream.reject_threshold);
    gauge.element.hidden = stream.threshold === null;
    levelMeter.update(stream.level);
    levelMeter.element.hidden = hasEnded;
  }
  return { element, update };
}

/** @returns {Page} */
export function createLivePage() {
  const grid = createElement("div", "grid");
  const renderStreams = createListRenderer(
    grid,
    (/** @type {StreamView} */ view) => view.stream,
    createStreamCard,
  );
  const tryButton = createButton("Try a voice", openTestDialog, { icon: "microphone" });
  const omissionNote = createElement("p", "muted");
  const emptyStates = {
    offline: createEmptyState(
      "activity",
      "Nobody is verified",
      "Streams appear again when the connection returns.",
    ),
    noSpeakers: createEmptyState(
      "people",
      "Start by enrolling someone",
      "spkd names only the voices that it knows. About 20 seconds of speech is enough.",
      createElement("a", { className: "button primary", href: "#speakers" }, "Go to Speakers"),
    ),
    noStreams: createEmptyState(
      "activity",
      "No audio is arriving",
      "Talk to your voice assistant, choose Try a voice, or give the daemon a microphone with `spkd serve --mic`.",
    ),
  };

  /** @param {LiveSnapshot | null} snapshot */
  function showSnapshot(snapshot) {
    const streams = snapshot?.streams ?? [];
    renderStreams(streams);
    grid.hidden = streams.length === 0;
    emptyStates.offline.hidden = snapshot !== null;
    emptyStates.noSpeakers.hidden = snapshot?.speaker_count !== 0;
    emptyStates.noStreams.hidden = !snapshot?.speaker_count || streams.length > 0;
    tryButton.disabled = !snapshot?.speaker_count;
    omissionNote.hidden = !snapshot || snapshot.stream_count <= streams.length;
    setText(omissionNote, `Showing ${streams.length} of ${snapshot?.stream_count} streams.`);
  }

  const header = createPageHeader("Live", "Who is talking on each stream, right now.", tryButton);
  return { children: [header, grid, omissionNote, ...Object.values(emptyStates)], showSnapshot };
}
