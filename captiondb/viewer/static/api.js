// Asking the server.

let run;

export async function ask(route, parameters, signal) {
  let response;
  try {
    response = await fetch(`api/${route}?${new URLSearchParams(parameters)}`, { signal });
  } catch {
    signal.throwIfAborted();
    throw new Error("The viewer does not answer. Start captiondb view again, then reload.");
  }
  if (!response.ok) throw new Error(await response.text());
  // Another viewer has the port now. Its pictures must not meet this one's captions.
  if ((run ??= response.headers.get("Viewer-Run")) !== response.headers.get("Viewer-Run")) {
    location.reload();
    throw new Error("The viewer was restarted.");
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
