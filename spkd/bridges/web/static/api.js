/** Requests to the bridge, and the types of its replies. docs/protocol.md defines the fields. */

/**
 * @typedef {"accept" | "reject" | "undecided"} Decision
 * @typedef {{speaker: string, score: number}} Candidate
 * @typedef {Candidate & {t: number}} Alert
 * @typedef {{decision: Decision, reason: string, speaker: string | null, accepted_speaker: string | null,
 *   score: number, speech: number, best_match: Candidate | null, runner_up: Candidate | null,
 *   threshold: number | null, model: string, warnings: string[], alerts: Alert[]}} Verdict
 * @typedef {Verdict & {id: number, time: string, kind: string, stream: string | null, client: string | null,
 *   model_id: string | null, audio: number, corrected: string | null, previous_name: string | null}} HistoryRecord
 * @typedef {{name: string, speech: number, recordings: number, band: string, enrolled: string,
 *   tags: string[]}} Speaker
 * @typedef {{id: string, speech: number}} Recording
 * @typedef {{stream: string, state: string, decision: Decision, reason: string, speaker: string | null,
 *   claim: string | null, score: number, speech: number, threshold: number | null,
 *   reject_threshold: number | null, level: number | null, trouble: string | null, alerts: Alert[]}} StreamView
 * @typedef {{min_new: number, min_added: number, recommended: number}} SpeechLimits
 * @typedef {{streams: StreamView[], stream_count: number, speaker_count: number,
 *   speech_limits: SpeechLimits}} LiveSnapshot
 * @typedef {{rate: number, enroll?: string, existing?: string, force?: true}} AudioHeader
 */

/**
 * @typedef {object} Replies The daemon's replies, by `op`.
 * @property {{speakers: Speaker[]}} speakers
 * @property {{recordings: Recording[]}} recordings
 * @property {{flac: string}} recording_audio
 * @property {object} rename
 * @property {{tags: string[]}} tag
 * @property {object} forget
 * @property {object} forget_recording
 * @property {{records: HistoryRecord[], days: number, audio: boolean}} history
 * @property {{flac: string}} history_audio
 * @property {{groups: HistoryRecord[][]}} history_groups
 * @property {Verdict} correct
 * @property {object} undo_correction
 */

// Unlike a cookie, local storage is not sent to other ports of this host.
const TOKEN_STORAGE_KEY = "spkd-token";
const LIVE_TIMEOUT_MS = 3000;

/** @type {SpeechLimits | null} */
let speechLimits = null;

export class ApiError extends Error {
  /** @param {string} message @param {string} code */
  constructor(message, code) {
    super(message);
    this.code = code;
  }
}

/** @param {string} token */
export function storeToken(token) {
  localStorage.setItem(TOKEN_STORAGE_KEY, token);
}

export function getToken() {
  return localStorage.getItem(TOKEN_STORAGE_KEY);
}

/** @param {string} path @param {RequestInit} options */
async function fetchJson(path, options) {
  const headers = { Authorization: `Bearer ${encodeURIComponent(getToken() ?? "")}` };
  const response = await fetch(`api/${path}`, { ...options, headers }).catch(() => {
    throw new ApiError(
      "the console's server does not answer; check that `spkd bridge web` is running",
      "no_bridge",
    );
  });
  const reply = await response.json();
  if (!response.ok) throw new ApiError(reply.message, reply.error);
  return reply;
}

/** @returns {Promise<LiveSnapshot>} */
export async function fetchLiveSnapshot() {
  const snapshot = await fetchJson("live", { signal: AbortSignal.timeout(LIVE_TIMEOUT_MS) });
  speechLimits = snapshot.speech_limits;
  return snapshot;
}

export function getSpeechLimits() {
  if (speechLimits === null) throw new Error("the daemon is not connected");
  return speechLimits;
}

/**
 * @template {keyof Replies} Op
 * @param {Op} op @param {object} fields
 * @returns {Promise<Replies[Op]>}
 */
export function sendRequest(op, fields = {}) {
  return fetchJson("request", { method: "POST", body: JSON.stringify({ op, ...fields }) });
}

/** One stream of mono audio to the daemon. Await each call before the next. */
export class AudioStream {
  #path = `streams/${(crypto.getRandomValues(new Uint32Array(1))[0] ?? 0).toString(16).padStart(8, "0")}`;
  #query;

  /** @param {AudioHeader} header */
  constructor(header) {
    this.#query = new URLSearchParams(Object.entries(header).map(([key, value]) => [key, String(value)]));
  }

  /** @param {Float32Array<ArrayBuffer>} samples @returns {Promise<Verdict>} The verdict so far. */
  sendSamples(samples) {
    return fetchJson(`${this.#path}/audio?${this.#query}`, { method: "POST", body: samples });
  }

  /** @returns {Promise<Verdict>} */
  end() {
    return fetchJson(`${this.#path}/end`, { method: "POST" });
  }

  /** A failure is ignored: the daemon also discards an enrollment whose audio stops. */
  async abort() {
    await fetchJson(`${this.#path}/abort`, { method: "POST" }).catch(() => {});
  }
}
