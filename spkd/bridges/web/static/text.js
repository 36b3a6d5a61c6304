/** Formats numbers, errors and verdicts for display. */

/** @import {Alert, Decision, Verdict} from "./api.js" */

/** @type {Record<string, string>} */
const REASON_EXPLANATIONS = {
  match: "The voice matches.",
  other_voice: "The voice does not match.",
  too_little_speech: "Too little speech to decide.",
  unsure: "The score is between the thresholds.",
  several_voices: "More than one person speaks.",
  talker_changed: "Another voice took over.",
  claim_changed: "The claimed speaker changed.",
  nobody_enrolled: "Nobody is enrolled.",
  checking: "Waiting for the speaker model.",
  silence: "No recent speech.",
  stalled: "Audio stopped, or arrives too late.",
  ended: "The stream ended.",
  forgotten: "The speaker was forgotten.",
  enrolling: "Collecting speech for an enrollment.",
  enrolled: "The enrollment is stored.",
};

/** @param {string} reason */
export function explainReason(reason) {
  return REASON_EXPLANATIONS[reason] ?? formatSentence(reason.replaceAll("_", " "));
}

/** @param {Verdict} verdict */
export function explainVerdict({ reason, best_match: bestMatch, threshold }) {
  if (!bestMatch || threshold === null) return explainReason(reason);
  const comparison = `scored ${formatScore(bestMatch.score)}, and the threshold was ${formatScore(threshold)}`;
  return `${explainReason(reason)} The best match, ${bestMatch.speaker}, ${comparison}.`;
}

/** @param {{decision: Decision, speaker: string | null}} verdict */
export function formatOutcome({ decision, speaker }) {
  if (decision === "accept") return speaker ?? "";
  if (decision === "reject") return speaker ? `Not ${speaker}` : "Unknown voice";
  return "Not identified";
}

/** Says why an undecided verdict has no name. @param {Verdict} verdict */
export function summarizeVerdict(verdict) {
  const { decision, reason, best_match: bestMatch } = verdict;
  if (decision !== "undecided") return formatOutcome(verdict);
  if (reason === "too_little_speech") return "Too short";
  if (reason === "several_voices") return "Several voices";
  return bestMatch && bestMatch.score > 0 ? `Possibly ${bestMatch.speaker}` : formatOutcome(verdict);
}

/** @param {Alert} alert */
export function formatAlert({ speaker, score, t }) {
  return `Watch list: ${speaker} scored ${formatScore(score)} at ${t.toFixed(0)}\u00a0s`;
}

/** @param {number} score */
export function formatScore(score) {
  return `${score < 0 ? "−" : "+"}${Math.abs(score).toFixed(1)}`;
}

/** @param {number} seconds */
export function formatSpeech(seconds) {
  return `${seconds.toFixed(seconds < 10 ? 1 : 0)}\u00a0s of speech`;
}

/** @param {number} count @param {string} noun */
export function formatCount(count, noun) {
  return `${count}\u00a0${noun}${count === 1 ? "" : "s"}`;
}

/** @param {string} isoTime */
export function formatTime(isoTime) {
  const time = new Date(isoTime);
  const isToday = time.toDateString() === new Date().toDateString();
  return time.toLocaleString([], { dateStyle: isToday ? undefined : "medium", timeStyle: "short" });
}

/** @param {string} message */
export function formatSentence(message) {
  return `${message.charAt(0).toUpperCase()}${message.slice(1)}${message.endsWith(".") ? "" : "."}`;
}

/** A daemon's message without its remedy, which names command-line options. @param {string} message */
export function formatProblem(message) {
  return formatSentence(message.split(";")[0] ?? "");
}

/** @param {unknown} error */
export function formatError(error) {
  return formatSentence(error instanceof Error ? error.message : String(error));
}
