// Fetches the files of this directory, with errors that name the file.

export const resolveUrl = (name) => new URL(name, import.meta.url).href;

const getFileName = (name) => name.split(/[?#]/)[0];

export async function fetchBytes(name, options) {
  const response = await fetch(resolveUrl(name), options).catch(() => null);
  const bytes = response?.ok && (await response.arrayBuffer().catch(() => null));
  if (bytes) return bytes;
  const reason = response && !response.ok ? `the server answered ${response.status}` : "the connection failed";
  throw new Error(`cannot download ${getFileName(name)}: ${reason}`);
}

/** Some hosts answer with a page of HTML for a missing file, which then fails to parse. */
export const createInvalidFileError = (name, cause) =>
  new Error(`${getFileName(name)} is missing or corrupt`, { cause });

export async function importModule(name) {
  try {
    return await import(resolveUrl(name));
  } catch (error) {
    await fetchBytes(name); // throws a more specific error, if the download is the cause
    throw createInvalidFileError(name, error);
  }
}

export async function fetchJson(name, options) {
  const bytes = await fetchBytes(name, options);
  try {
    return JSON.parse(new TextDecoder().decode(bytes));
  } catch (error) {
    throw createInvalidFileError(name, error);
  }
}

export const readManifest = () => fetchJson("i2i.json", { cache: "no-cache" });
