// Asking the server.

let source;

export async function ask(route, parameters, signal) {
  let response;
  try {
    response = await fetch(`api/${route}?${new URLSearchParams(parameters)}`, { signal });
  } catch {
    signal.throwIfAborted();
    throw new Error("The viewer does not answer. Start captiondb view again, then reload.");
  }
  // Another viewer has the port, or the dataset was replaced. Its pictures must not meet the old
  // captions.
  const now = ["Viewer-Run", "Dataset-Version"].map((name) => response.headers.get(name));
  if (now.every(Boolean) && (source ??= String(now)) !== String(now)) {
    location.reload();
    throw new Error("The dataset has changed.");
  }
  if (!response.ok) {
    const text = await response.text();
    const isJson = response.headers.get("Content-Type") === "application/json";
    throw Object.assign(new Error(text), isJson && JSON.parse(text));
  }
  const answer = await response.json();
  signal.throwIfAborted();
  return answer;
}

/** Each answer until one is `done`. The server holds a request while it works. */
export async function* follow(route, parameters, signal) {
  for (let answer; !answer?.done; ) yield (answer = await ask(route, parameters, signal));
}

/** Runs `work` on a few items at a time, in order, and leaves the browser connections to spare. */
export async function inBatches(items, size, work) {
  const waiting = [...items];
  const lane = async () => {
    while (waiting.length) await work(waiting.splice(0, size));
  };
  await Promise.all([lane(), lane(), lane()]);
}
