// Requests to the server that sent this page, with its API key if it has one.

const login = document.getElementById("login");
login.querySelector("form").addEventListener("submit", () => {
  sessionStorage.setItem("key", document.getElementById("key").value.trim());
});

/** The response, or an error with the server's own message. */
export async function request(path, options = {}) {
  const key = sessionStorage.getItem("key");
  const response = await fetch(path, { ...options, headers: key ? { authorization: `Bearer ${key}` } : {} });
  if (response.ok) return response;
  if (response.status === 401 && !login.open) {
    if (key) login.querySelector("label").textContent = "That is not this server's API key.";
    login.showModal();
  }
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `the server answered ${response.status}`);
}

/** The chunks of a streamed answer. One that breaks off is an error. */
export async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("the connection closed before the answer was complete");
}
