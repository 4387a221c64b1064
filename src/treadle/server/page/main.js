// Polls the server while the page is visible, and asks for the key if it wants one.

import { hasKey, serverInfo, setKey } from "./api.js";
import { addSample, forgetSamples, startCharts } from "./charts.js";
import { startChat } from "./chat.js";
import { announce, byId } from "./dom.js";
import { showPlan } from "./plan.js";

const POLL_MS = 1000;
const SLOW_MS = 5000; // the scheduler answers between steps
const ROUTES = { embed: "/v1/embeddings", rerank: "/v1/rerank", classify: "/classify" };
let polling = new AbortController();

function showStatus(status, problem = "") {
  announce(byId("status"), status);
  announce(byId("problem"), problem);
  byId("status").classList.toggle("live", status === "Live");
  document.body.classList.toggle("stale", status !== "Live" && status !== "Paused");
}

function showTasks(tasks) {
  const generates = tasks.includes("generate");
  const uses = tasks.map((task) => `${task} texts at ${ROUTES[task]}`).join(" and ");
  byId("composer").hidden = !generates;
  announce(byId("no-chat"), generates ? "" : `This model does not chat. It can ${uses}.`);
}

function askForKey() {
  showStatus("Locked");
  byId("key-label").textContent = hasKey()
    ? "The server refused that API key. Try again:"
    : "This server needs its API key:";
  byId("unlock").hidden = false;
  byId("key").focus();
}

async function poll(signal) {
  if (signal.aborted) return;
  const slow = setTimeout(() => showStatus("In a long step"), SLOW_MS);
  try {
    const info = await serverInfo(signal);
    showStatus(info.internal_states[0].paused ? "Paused" : "Live");
    byId("unlock").hidden = true;
    showPlan(info);
    showTasks(info.tasks);
    addSample(info.internal_states);
  } catch (error) {
    if (signal.aborted) return;
    if (error.status === 401) return askForKey();
    forgetSamples();
    showStatus("Offline", `No figures, as ${error.message}. The page keeps trying.`);
  } finally {
    clearTimeout(slow);
  }
  setTimeout(poll, POLL_MS, signal);
}

function restartPolling() {
  polling.abort();
  polling = new AbortController();
  forgetSamples();
  if (!document.hidden) poll(polling.signal);
}

byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  setKey(byId("key").value);
  byId("key").value = "";
  byId("prompt").focus();
  restartPolling();
});
document.addEventListener("visibilitychange", restartPolling);
startChat();
startCharts();
restartPolling();
